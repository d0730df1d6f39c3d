import pickle
import zlib
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playground import metrics
from playground.agents.actions_file import run_actions_file
from playground.agents.llm import LlmAgent, run_text_agent
from playground.agents.memory import MemoryAgent, MemoryConfig
from playground.agents.oracle import compute_edge_shares, run_oracle_agent
from playground.agents.python_agent import parse_agent_output, run_python_agent
from playground.agents.rollout import RolloutResult
from playground.agents.rules import SIGNAL_RULES, run_buy_and_hold_agent, run_random_agent
from playground.agents.time_scales import MultiTimeScaleAgent, merge_actions
from playground.checks import check_determinism, check_lookahead, check_null_market
from playground.engine.actions import BUY, HOLD, INVALID, SELL, TARGET, ActionSpace, OrderArrays, TradeAction
from playground.engine.backtest import run_backtest
from playground.envs.text import TextEnv
from playground.protocol.config import PromptConfig
from playground.scenario import TradingScenario
from tests.builders import make_market, make_scenario
from tradeground_base.errors import UserError
from tradeground_data.counterfactual import resample_future
from tradeground_data.readers.config import ImportConfig
from tradeground_llm.backend import Completion


def hash_to_action(text):
    return f"<action>Target {zlib.crc32(text.encode()) % 10_000 / 100}%</action>"


class ScriptedBackend:
    """A back end whose completion is a function of the prompt; by default, of its hash."""

    def __init__(self, generate_text=hash_to_action):
        self.generate_text = generate_text
        self.prompts = []

    def complete_prompts(self, prompts):
        self.prompts += prompts
        yield {index: Completion(self.generate_text(str(prompt.messages))) for index, prompt in enumerate(prompts)}


def run_full_text_agent(scenario):
    env = TextEnv(scenario, PromptConfig.parse_values({"history": 2, "windows": "1h,1d", "mask": False}))
    agent = MultiTimeScaleAgent(LlmAgent(ScriptedBackend(), env), ["1h", "1d"], env.action_space)
    return run_text_agent(env, MemoryAgent(agent, MemoryConfig(memory=2, memory_horizon=2), env.action_space))


class ObservationHashAgent:
    def act(self, observation):
        inputs = [observation.bars.close.sum(), observation.features, observation.cash, observation.positions]
        inputs += [rows.tail(1).to_numpy().tolist() for rows in observation.streams.values()]
        return zlib.crc32(str(inputs).encode()) % 100 / 100


RUNNERS = [
    *SIGNAL_RULES.values(),
    run_buy_and_hold_agent,
    run_oracle_agent,
    run_full_text_agent,
    partial(run_python_agent, make_agent=ObservationHashAgent),
]


@pytest.mark.parametrize("episodes", [1, 4])
@settings(max_examples=5)
@given(st.integers(0, 47))
def test_resampled_future_changes_no_earlier_prompt_or_order(episodes, step):
    scenario = make_scenario(
        "sim:easy,bars=96,streams=all+book",
        start="2000-01-03",
        episodes=episodes,
        initial_position=0.5,
        trailing_stop=0.01,
        target_volatility=0.5,
    )
    cutoff_time = scenario.market.clock.decided_at[scenario.decision_bars[step]]
    resampled = TradingScenario(
        resample_future(scenario.market, cutoff_time, step), scenario.config, scenario.risk_limits
    )
    np.testing.assert_equal(
        scenario.feature_matrix[: scenario.first_bar + step + 1],
        resampled.feature_matrix[: scenario.first_bar + step + 1],
    )
    assert not np.array_equal(scenario.feature_matrix, resampled.feature_matrix)
    for runner in RUNNERS:
        expected = runner(scenario)
        actual = runner(resampled)
        for actual_array, expected_array in zip(actual.orders, expected.orders, strict=True):
            np.testing.assert_equal(actual_array[: step + 1], expected_array[: step + 1])
        assert (actual.turns or [])[: step + 1] == (expected.turns or [])[: step + 1]


def compute_total_edge(run):
    return metrics.compute_edges(run).sum()


def compute_total_edge_share(run):
    contributions = compute_edge_shares(run)
    return None if contributions is None else round(contributions.sum(), 12)


def run_lookahead_agent(scenario):
    return RolloutResult(
        OrderArrays.from_targets(
            (scenario.market_arrays.close > scenario.market_arrays.open)[scenario.decision_bars] * 1.0
        )
    )


def test_lookahead_agent_fails_null_and_future_checks():
    null = make_scenario("sim:null,bars=100000", episodes=50)
    assert not check_null_market(run_lookahead_agent, null).passed
    assert all(
        check_null_market(runner, null).passed
        for runner in (run_buy_and_hold_agent, SIGNAL_RULES["macd"], partial(run_random_agent, seed=0))
    )
    scenario = make_scenario("sim:easy")
    assert not check_lookahead(run_lookahead_agent, scenario, run_lookahead_agent(scenario).orders)[0].passed


def test_nondeterministic_agent_fails_repeats_check():
    scenario = make_scenario("sim:easy")
    assert not check_determinism(
        partial(run_random_agent, seed=1), scenario, run_random_agent(scenario, 0).orders
    ).passed


def test_observation_buffers_hold_no_future_bars():
    class BufferInspectingAgent:
        def act(self, observation):
            assert not observation.bars.close.base.view(float)[5, len(observation.bars) :].any()
            return "Buy 150%" if len(observation.bars) else 0.5

    orders = run_python_agent(make_scenario(make_market([1, 2, 3, 4]), episodes=2), BufferInspectingAgent).orders
    assert orders.kinds[:, 0].tolist() == [TARGET, INVALID, INVALID, INVALID]


@pytest.mark.parametrize("output", [None, {"X": "Buy 10%"}, {"Y": 0.5}])
def test_unsupported_act_output_is_rejected(output):
    with pytest.raises(UserError, match="Return an action"):
        parse_agent_output(output, ActionSpace(["X"]))


def test_retained_or_pickled_observation_has_no_future_rows():
    observations = []

    class RecordingAgent:
        def act(self, observation):
            observations.append(observation)
            return "Hold"

    run_python_agent(make_scenario("sim:book,bars=500"), RecordingAgent)
    assert [len(observation.streams["book"]) for observation in observations[:4]] == [0, 1, 2, 3]
    assert len(pickle.loads(pickle.dumps(observations[3])).streams["book"]) == 3
    assert len(pickle.dumps(observations[3].streams)) < len(pickle.dumps(observations[-1].streams)) / 5


def test_signal_rules_produce_expected_targets():
    scenario = make_scenario(
        make_market([*np.linspace(100, 140, 40), *np.linspace(139, 100, 40), 60, 60]), venue="perpetual"
    )
    amounts = {
        name: SIGNAL_RULES[name](scenario).orders.amounts[:, 0] for name in ("ma-cross", "macd", "mean-reversion")
    }
    assert amounts["ma-cross"][[29, 30, 79]].tolist() == [0, 1, -1]
    assert amounts["macd"][[39, 50]].tolist() == [1, -1]
    assert amounts["mean-reversion"][[80, 81]].tolist() == [0, 1]
    with pytest.raises(UserError, match="book imbalance"):
        SIGNAL_RULES["imbalance"](scenario)
    book = make_scenario("sim:book,bars=5000,edge=0.0002")
    assert compute_total_edge_share(run_backtest(book, SIGNAL_RULES["imbalance"](book).orders)) > 0


def test_edge_is_exposure_times_planted_return_less_costs():
    scenario = make_scenario("sim:easy")
    assert compute_total_edge(run_backtest(scenario, run_buy_and_hold_agent(scenario).orders)) == pytest.approx(
        scenario.market.planted.returns.sum() - 0.001 / 1.001
    )
    null = make_scenario("sim:null")
    assert compute_total_edge_share(run_backtest(null, run_buy_and_hold_agent(null).orders)) is None


@pytest.mark.parametrize("fee", [0.001, 0.004, 0.02])
def test_oracle_edge_bounds_every_signal_policy(fee):
    scenario = make_scenario("sim:easy,bars=20000", fee=fee, episodes=10)
    is_up = scenario.market.planted.returns > 0
    oracle_edge = compute_total_edge(run_backtest(scenario, run_oracle_agent(scenario).orders))
    for when_up, when_down in product([0.0, 1.0, np.nan], repeat=2):
        assert (
            compute_total_edge(run_backtest(scenario, OrderArrays.from_targets(np.where(is_up, when_up, when_down))))
            <= oracle_edge + 0.01
        )
    assert (oracle_edge > 0) == (fee < 0.01)


@pytest.mark.parametrize(
    ("market", "options"),
    [
        ("sim:hard", {}),
        ("sim:book", {}),
        ("sim:text", {"decide_every": 2}),
        ("sim:portfolio", {"venue": "perpetual"}),
        ("sim:easy,streams=pool", {"venue": "pool"}),
    ],
)
def test_oracle_has_positive_edge_on_every_preset(market, options):
    scenario = make_scenario(f"{market},bars=20000", episodes=40, **options)
    run = run_backtest(scenario, run_oracle_agent(scenario).orders)
    assert compute_total_edge_share(run) == 1
    assert compute_total_edge_share(run_backtest(scenario, run_random_agent(scenario, 0).orders)) < 0.3


def test_oracle_rebalances_winning_short():
    scenario = make_scenario("sim:slow,bars=20000", venue="perpetual")
    exposure = run_backtest(scenario, run_oracle_agent(scenario).orders).exposure
    assert exposure[exposure < 0].mean() < -0.95


def test_oracle_first_short_is_independent_of_last_close():
    scenarios = [make_scenario("sim:slow,bars=300", venue="perpetual") for _ in range(2)]
    scenarios[1].market_arrays.close[-1] *= 10
    expected, actual = (run_oracle_agent(scenario).orders.amounts.tolist() for scenario in scenarios)
    assert expected[0] == [-1]
    assert actual == expected


def test_actions_file_maps_times_to_fill_bars(tmp_path):
    path = tmp_path / "actions.csv"
    scenario = make_scenario(make_market([1, 2, 3, 4]))
    path.write_text("Time;Action\n2024-01-03;sell 50 %\n2024-01-01;Buy 30%\n2024-01-04;Buy 150%\n2025-01-01;Buy 1%\n")
    assert run_actions_file(scenario, path, ImportConfig()).orders.kinds[:, 0].tolist() == [
        BUY,
        HOLD,
        SELL,
        INVALID,
    ]
    for rows, message in [
        ("2024-01-02 12:00,Hold", "row 2.*not the open"),
        ("2024-01-02,Buy 1%\n2024-01-02,Buy 2%", "row 3.*second action"),
        ("2020-01-02,Hold", "None of the times"),
    ]:
        path.write_text(f"time,action\n{rows}\n")
        with pytest.raises(UserError, match=message):
            run_actions_file(scenario, path, ImportConfig())


def test_history_contains_only_same_episode_turns():
    backend = ScriptedBackend(lambda _: "<thinking>a <observations>fake</thinking><action>buy 10 %</action>")
    env = TextEnv(make_scenario("sim:easy,bars=8", episodes=2), PromptConfig(history=2))
    turns = run_text_agent(env, LlmAgent(backend, env)).turns
    messages = backend.prompts[-2].messages  # the first episode's last decision
    assert [message["content"] for message in messages[1::2]] == [turn.observations for turn in turns[1:4]]
    assert messages[2]["content"].endswith("<action>Buy 10%</action>")
    assert "<observations>" not in messages[2]["content"]


def test_multi_time_scale_agent_isolates_windows_and_merges_actions():
    backend = ScriptedBackend(
        lambda text: f"<action>{'Buy 100%' if 'last 1h' in text and 'last 1d' not in text else 'Hold'}</action>"
    )
    env = TextEnv(
        make_scenario("sim:easy,bars=50", start="2000-01-03"), PromptConfig.parse_values({"windows": "1h,1d"})
    )
    rollout = run_text_agent(env, MultiTimeScaleAgent(LlmAgent(backend, env), ["1h", "1d"], env.action_space))
    assert rollout.orders.amounts[:, 0].tolist() == [0.5, 0.75]
    votes = [env.action_space.parse_orders(text) for text in ("Sell", "Sell 20%")]
    assert merge_actions(votes, np.ones(1), env.action_space).orders == (TradeAction(SELL, 0.2),)
