"""Seeded simulations of every interval, test and verdict, under a null and under an effect."""
