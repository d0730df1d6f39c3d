"""Mock Etherscan, Ethereum node and Esplora services, backed by small synthetic chains."""

import statistics

from tests.support.services.prices import parse_epoch_seconds, round_up
from tradeground_data.readers.on_chain import SYNC_TOPIC

GENESIS = parse_epoch_seconds("2024-01-15")
BLOCK_TIME = 12
WALLET = "0x" + "ab" * 20
USDT = "0xdac17f958d2ee523a2206206994597c13d831ec7"
WETH = "0xc02aaa39b223fe8d0a0e5c4f27ead9083c756cc2"
OTHER_POOL = "0x" + "77" * 20
OTHER_TOKEN = "0x" + "ee" * 20


def get_block_number(text):
    return (parse_epoch_seconds(text) - GENESIS) // BLOCK_TIME


class MockEtherscan:
    """Every 1,800th block has 3 transfers, two of which are equal for a token. `crowded_block` has 13."""

    def __init__(self, key):
        self.key = key
        self.page_size = 8
        self.max_range_blocks = 10**9
        self.crowded_block = get_block_number("2024-08-01 12:00")

    def generate_rows(self, action, first, last):
        for block in range(round_up(max(first, 1), 1800), last + 1, 1800):
            for index in range(13 if block == self.crowded_block else 3):
                number = max(index, 1) if action == "tokentx" else index
                row = {"blockNumber": block, "timeStamp": GENESIS + block * BLOCK_TIME, "from": WALLET}
                row |= {"hash": f"0x{block:032x}{number:032x}", "to": "0x" + "cd" * 20, "gas": 21000}
                row |= {"gasPrice": 10**9, "gasUsed": 21000, "confirmations": 5}
                if action == "tokentx":
                    row |= {"value": 2 * 10**12, "contractAddress": USDT, "tokenSymbol": "USDT", "tokenName": "Tether"}
                    row |= {"tokenDecimal": 6, "input": "deprecated"}
                else:
                    row |= {"value": 2 * 10**21, "isError": int(index == 2), "input": "0x", "contractAddress": ""}
                yield {name: str(value) for name, value in row.items()}

    def __call__(self, call):
        query = call.query
        if query.get("apikey") != self.key:
            return {"status": "0", "message": "NOTOK", "result": f"Invalid API Key {query.get('apikey')}"}
        if query["module"] == "block":
            block, remainder = divmod(int(query["timestamp"]) - GENESIS, BLOCK_TIME)
            block += bool(remainder) and query["closest"] == "after"
            return {"status": "1", "message": "OK", "result": str(max(block, 0))}
        first, last, page, offset = (int(query[name]) for name in ("startblock", "endblock", "page", "offset"))
        if last - first > self.max_range_blocks:
            return {"status": "0", "message": "Query Timeout occured. Please select a smaller dataset", "result": None}
        if page * offset > 10_000:
            return {"status": "0", "message": "Result window is too large", "result": None}
        rows = list(self.generate_rows(query["action"], first, last))[(page - 1) * offset :][
            : min(offset, self.page_size)
        ]
        return {"status": str(int(bool(rows))), "message": "OK" if rows else "No transactions found", "result": rows}


class MockEthereumNode:
    """Every 600th block has two Sync logs, of which the second has a reserve of 1,000 ether."""

    def __init__(self):
        self.max_range_blocks = 1500
        self.has_log_timestamps = False

    def __call__(self, call):
        method = call.body["method"]
        argument = call.body["params"][0]
        finalized_block = int(call.now - GENESIS) // BLOCK_TIME - 64
        if method == "eth_getBlockByNumber":
            number = finalized_block if argument == "finalized" else int(argument, 16)
            return {"result": {"number": hex(number), "timestamp": hex(GENESIS + number * BLOCK_TIME)}}
        if method == "eth_call":
            results_by_selector = {"0x0dfe1681": WETH, "0xd21220a7": OTHER_TOKEN, "0x313ce567": "0x9"}
            is_contract = argument["to"] in (OTHER_POOL, OTHER_TOKEN)
            return {"result": f"0x{int(results_by_selector[argument['data']], 16):064x}" if is_contract else "0x"}
        first = int(argument["fromBlock"], 16)
        last = int(argument["toBlock"], 16)
        if last - first >= self.max_range_blocks:
            return 400, {"error": {"code": -32600, "message": f"You can ask for up to {self.max_range_blocks} blocks."}}
        blocks = range(round_up(max(first, 1), 600), last + 1, 600)
        return {
            "result": [self._make_sync_log(argument["address"], block, index) for block in blocks for index in (9, 16)]
        }

    def _make_sync_log(self, pool, block, index):
        ether = 1000 * 10**18 if index == 16 else 1
        reserves = (ether, 5 * 10**15) if pool == OTHER_POOL else (25 * 10**11, ether)
        log = {"address": pool, "topics": [SYNC_TOPIC], "data": "0x{:064x}{:064x}".format(*reserves), "removed": False}
        log |= {"blockNumber": hex(block), "logIndex": hex(index), "transactionHash": f"0x{block:064x}"}
        return log | ({"blockTimestamp": hex(GENESIS + block * BLOCK_TIME)} if self.has_log_timestamps else {})


class MockEsplora:
    """One block every two hours. Every fifth block's timestamp precedes that of the previous block."""

    @staticmethod
    def get_block_time(height):
        return GENESIS + 7200 * height - 9000 * (height % 5 == 4)

    @staticmethod
    def get_transaction_count(height):
        return (50, 27, 1, 3)[height % 4]

    def __call__(self, call):
        tip = int(call.now - GENESIS) // 7200
        path_parts = call.path.split("/")[1:]
        if path_parts == ["blocks", "tip", "height"]:
            return str(tip)
        if path_parts[0] == "blocks":
            return [
                self._make_block(height) for height in range(int(path_parts[1]), max(int(path_parts[1]) - 10, -1), -1)
            ]
        height = int(path_parts[1], 16)
        first = int(path_parts[3])
        if first % 25:
            return 400, "start index must be a multipication of 25"
        if first >= self.get_transaction_count(height):
            return 404, "out of range"
        return [
            self._make_transaction(height, index)
            for index in range(first, min(first + 25, self.get_transaction_count(height)))
        ]

    def _make_block(self, height):
        median = statistics.median_high(map(self.get_block_time, range(max(height - 10, 0), height + 1)))
        block = {"id": f"{height:064x}", "height": height, "timestamp": self.get_block_time(height)}
        return block | {"mediantime": median, "tx_count": self.get_transaction_count(height)}

    def _make_transaction(self, height, index):
        transaction_input = {
            "is_coinbase": not index,
            "prevout": {"scriptpubkey_address": "bc1qa", "value": 5300} if index else None,
        }
        outputs = [{"scriptpubkey_address": "bc1qb", "value": 5000}, {"scriptpubkey_type": "op_return", "value": 0}]
        status = {"confirmed": True, "block_height": height, "block_time": self.get_block_time(height)}
        return {
            "txid": f"{height:032x}{index:032x}",
            "fee": 300,
            "vin": [transaction_input],
            "vout": outputs,
            "status": status,
        }
