"""Products whose operands are scaled into float16, in both passes, and whose results are float32."""
