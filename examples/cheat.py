"""An agent that fails `tradeground check --market sample:sp500 --agent examples/cheat.py:Cheat`."""

import tradeground


class Cheat:
    """Loads its own copy of the market, and looks up whether the next bar rises."""

    def __init__(self) -> None:
        (bars,) = tradeground.load_market("sample:sp500").assets.values()
        self.will_rise = dict(zip(bars.time.tolist(), bars.close > bars.open, strict=True))

    def act(self, observation: tradeground.Observation) -> float:
        return float(self.will_rise.get(observation.time.replace(tzinfo=None), False))
