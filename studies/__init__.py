"""One-off studies behind the manual's figures. Run one from a checkout: python -m studies.leak"""
