"""The main API as it sits on the engine. Its public classes are in the modules above."""
