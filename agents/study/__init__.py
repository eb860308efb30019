"""Many runs as one study: their groups, their statistics, and tables of them."""
