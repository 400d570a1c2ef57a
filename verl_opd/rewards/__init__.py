"""Reward functions, in the form that `reward.custom_reward_function` takes."""
