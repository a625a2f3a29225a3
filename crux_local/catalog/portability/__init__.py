"""Whether model providers will take a tool. A tool that a provider refuses fails every request that offers it."""
