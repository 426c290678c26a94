"""What the tests share: comparing with eager, supervising forks, and writing random programs."""
