"""News sentiment and risk: scoring, distillation, and the signals that agents observe."""
