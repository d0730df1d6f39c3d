"""Language models, independent of trading: back ends, generation and fine-tuning utilities."""
