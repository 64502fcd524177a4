"""Products with operands scaled into float16, in both passes, and with float32 results."""
