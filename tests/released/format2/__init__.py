"""What commit 863937a (format 2) stored. Every later version must open it whole.

The files data/format2-* were written by that commit. Never write them again to make a test pass.
"""
