"""`ReplayBuffer`, what it stores, and staging. It knows neither gin nor Dopamine."""
