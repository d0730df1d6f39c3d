from tradeground import Observation


class Breakout:
    """Buy a 20-bar high, and sell a 10-bar low."""

    def act(self, observation: Observation) -> str:
        closes = observation.bars.close
        if len(closes) >= 20 and closes[-1] >= closes[-20:].max():
            return "Target 100%"
        if len(closes) >= 20 and closes[-1] <= closes[-10:].min():
            return "Target 0%"
        return "Hold"
