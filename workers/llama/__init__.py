"""The only package that touches llama.cpp. Callers keep to its limits, because it aborts rather than raises."""
