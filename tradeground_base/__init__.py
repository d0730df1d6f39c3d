"""Utilities shared by all packages: errors, configs, the artifact store, the SQLite cache and hardware selection."""

import logging
import os

# Hugging Face libraries read this when they are imported, and every package imports this one first.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# PEFT imports bitsandbytes if it is installed, which warns of a missing CPU kernel even without 4-bit quantization.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
