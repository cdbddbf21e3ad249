"""Running the actor and the critic on stored actions. Only `Decisions` is promised to users."""
