def pytest_configure(config):
    config.addinivalue_line(
        "markers", "stock_comparison: CI repeats it on the oldest transformers that is allowed"
    )
