"""The four stages of every job: `read`, `resolve`, `validate` and `finish`."""
