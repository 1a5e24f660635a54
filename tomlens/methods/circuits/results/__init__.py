"""The results of finding and of testing circuits. They open without torch."""
