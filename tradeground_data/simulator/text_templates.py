"""The text of simulated news, posts and events.

A sentence is a template with one sentiment word. Those words come in positive/negative pairs of equal length, so only
their meaning reveals the switch. The training and test vocabularies share no template and no sentiment word.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SentimentVocabulary:
    word_pairs: dict[str, str]
    """For each slot name, its space-separated positive/negative word pairs."""
    templates: dict[str, tuple[str, ...]]
    """For each stream, sentence templates with {asset} and one slot."""

    def build_sentences(self, stream: str, asset: str) -> tuple[list[str], list[str]]:
        """Return all negative sentences, and their positive counterparts in the same order."""
        negative_sentences = []
        positive_sentences = []
        for template in self.templates[stream]:
            for slot, word_pairs in self.word_pairs.items():
                if f"{{{slot}}}" not in template:
                    continue
                for word_pair in word_pairs.split():
                    positive_word, negative_word = word_pair.split("/")
                    negative_sentences.append(template.format(asset=asset, **{slot: negative_word}))
                    positive_sentences.append(template.format(asset=asset, **{slot: positive_word}))
        return negative_sentences, positive_sentences


TRAINING_VOCABULARY = SentimentVocabulary(
    word_pairs={
        "quality": "good/poor great/awful strong/dismal superb/woeful healthy/fragile positive/negative "
        "excellent/miserable wonderful/appalling promising/troubling encouraging/distressing bright/gloomy "
        "solid/shaky amazing/ominous splendid/dreadful impressive/disastrous nice/grim awesome/harmful "
        "outstanding/frightening exciting/alarming rosy/weak marvelous/dangerous",
        "feeling": "happy/angry pleased/worried delighted/terrified confident/disgusted excited/fearful "
        "thrilled/dismayed cheerful/outraged proud/upset content/anxious thankful/troubled jubilant/desolate",
        "moves": "rises/falls gains/drops soars/sinks surges/slumps rallies/plunges improves/declines "
        "grows/fades booms/tanks climbs/slides increases/collapses strengthens/disappoints",
        "outcome": "success/failure victory/scandal blessing/disaster milestone/nightmare delight/setback gift/flop",
    },
    templates={
        "news": (
            "Analysts call the outlook for {asset} {quality}",
            "{asset} posts {quality} quarterly results",
            "Audit of {asset} ends with {quality} findings",
            "Funds describe {quality} conditions for {asset}",
            "Investors are {feeling} about {asset}",
            "Survey finds {asset} holders {feeling}",
            "Demand for {asset} {moves}",
            "{asset} revenue {moves} again",
            "Interest in {asset} {moves} among banks",
            "{asset} upgrade turns out to be a {outcome}",
            "Launch of {asset} wallet called a {outcome}",
        ),
        "posts": (
            "{asset} looks {quality} today",
            "just read the {asset} update, {quality} stuff",
            "what {quality} news for {asset}",
            "I am so {feeling} about {asset}",
            "everyone holding {asset} is {feeling} right now",
            "my faith in {asset} {moves} by the hour",
            "the {asset} community {moves} day after day",
            "this {asset} release is a {outcome}",
        ),
    },
)

TEST_VOCABULARY = SentimentVocabulary(
    word_pairs={
        "quality": "fantastic/atrocious terrific/terrible fabulous/horrible stellar/abysmal "
        "brilliant/worrisome optimistic/depressing magnificent/devastating robust/feeble "
        "exceptional/problematic hopeful/painful reassuring/disturbing",
        "feeling": "joyful/scared ecstatic/panicked satisfied/horrified elated/afraid grateful/saddened "
        "overjoyed/depressed enthusiastic/disheartened",
        "moves": "jumps/dives thrives/crashes advances/plummets expands/shrinks rebounds/crumbles "
        "skyrockets/evaporates recovers/dwindles",
        "outcome": "triumph/debacle boon/mess windfall/meltdown masterpiece/catastrophe",
    },
    templates={
        "news": (
            "Report says prospects for {asset} are {quality}",
            "{asset} delivers {quality} earnings",
            "Review points to {quality} times for {asset}",
            "Traders left {feeling} by {asset} announcement",
            "{asset} customers say they are {feeling}",
            "Adoption of {asset} {moves}",
            "Business on the {asset} network {moves}",
            "New {asset} partnership proves a {outcome}",
        ),
        "posts": (
            "honestly {asset} seems {quality}",
            "saw the latest {asset} numbers, simply {quality}",
            "feeling {feeling} with {asset} tonight",
            "{asset} owners sound {feeling} lately",
            "support for {asset} {moves} as we speak",
            "that {asset} deal was a total {outcome}",
        ),
    },
)

NEWS_SOURCES = ("Daily Ledger", "Chain Courier", "Market Wire")

EVENT_TEMPLATES = (
    (
        "policy",
        "regulation",
        "A regulator suspends funds that hold {asset}",
        "A regulator approves funds that hold {asset}",
    ),
    (
        "policy",
        "interest rates",
        "The central bank raises interest rates for {asset} buyers",
        "The central bank lowers interest rates for {asset} buyers",
    ),
    (
        "upgrade",
        "technology",
        "An upgrade of the {asset} network fails",
        "An upgrade of the {asset} network works",
    ),
    (
        "listing",
        "liquidity",
        "A large exchange ends {asset} trading",
        "A large exchange adds {asset} trading",
    ),
)
"""Each entry is (type, factors, negative description, positive description)."""
