"""Settings, presets and costs, and the engine's parts made from them."""
