"""Reading and checking gin configurations, ours and Dopamine's."""
