"""What the releases of formats 1 and 2 offered and stored. Every later version must pass.

Each release wrote its own data files. Never write them again to make a test pass.
"""
