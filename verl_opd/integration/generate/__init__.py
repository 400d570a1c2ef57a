"""`verl-opd generate`, where it needs verl: its config, its reward and its rollout engines."""
