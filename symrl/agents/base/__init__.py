"""What all agents are made of: `Agent`, its builder, and the off-policy and on-policy learners."""
