"""Pretrained networks on jaxquant's ops; run one with `python -m examples.NAME`."""
