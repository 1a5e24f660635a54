"""The fast runner: the numbers of the reference, without computing what no edit can change."""
