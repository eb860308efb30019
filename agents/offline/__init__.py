"""Training and scoring agents on logged steps."""
