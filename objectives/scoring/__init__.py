"""Running the actor and the critic on a stored batch. Private: nothing here is promised to users."""
