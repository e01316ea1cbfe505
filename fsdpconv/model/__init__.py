"""config.json, side files and facts about architectures. The one place that touches transformers."""
