"""The table of venues. All other code reads a venue's properties from its `VenueSpec`, and never tests its name.

A venue that combines the existing quote models and account rules needs only an entry in `VENUES`. A new quote model
also needs a constant here, a branch in `venues.quote_order` and its arrays in `MarketArrays`: the kernels dispatch
on an integer, because numba can neither inline nor cache a call through a table of functions.
"""

from dataclasses import dataclass

# Quote models: a fill at the bar's open, a walk through an order book's levels, or a constant-product swap.
BAR_MODEL = 0
BOOK_MODEL = 1
POOL_MODEL = 2


@dataclass(frozen=True)
class VenueSpec:
    name: str
    quote_model: int
    config_keys: tuple[str, ...]
    """The venue-dependent config keys that apply here. A key that only other venues list must keep its default."""
    required_stream: str | None = None
    """The stream that the quote model reads. A snapshot market that has this stream defaults to this venue."""
    is_margined: bool = False
    """Whether the account can go short, use leverage and be liquidated."""
    pays_funding: bool = False
    default_fee: float | None = None
    """None selects the market's own fee."""
    cost_template: str = ""
    """The prompt's text after the fee. `{gas_percent}` is the gas as a percentage of the starting equity."""


DEFAULT_VENUE = VenueSpec("exchange", BAR_MODEL, config_keys=("volume_cap", "slippage"))

VENUES = {
    venue.name: venue
    for venue in (
        DEFAULT_VENUE,
        VenueSpec(
            "book",
            BOOK_MODEL,
            config_keys=("slippage",),
            required_stream="book",
            cost_template=" plus the spread",
        ),
        VenueSpec(
            "pool",
            POOL_MODEL,
            config_keys=("gas",),
            required_stream="pool",
            default_fee=0.003,
            cost_template=" plus price impact and gas worth {gas_percent:.2g}% of your starting equity",
        ),
        VenueSpec(
            "perpetual",
            BAR_MODEL,
            config_keys=("volume_cap", "slippage", "leverage", "maintenance_margin", "funding_rate"),
            is_margined=True,
            pays_funding=True,
            cost_template=", and positions pay or earn funding",
        ),
    )
}


def get_venue_spec(name: str | None) -> VenueSpec:
    """Return the spec of the venue `name`, or of the default venue if `name` is None."""
    return DEFAULT_VENUE if name is None else VENUES[name]


def list_unused_keys(venue: VenueSpec) -> list[str]:
    """Return the config keys that apply on some other venue and have no effect on `venue`."""
    keys = {key for other_venue in VENUES.values() for key in other_venue.config_keys}
    return sorted(keys.difference(venue.config_keys))


def format_venue_names(names: list[str]) -> str:
    """Return `names` as alternatives in a sentence, such as "book, pool or perpetual"."""
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} or {names[-1]}"
