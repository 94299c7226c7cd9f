"""From a rollout to a learner's inputs: advantages, returns and shuffled epochs."""
