"""An OpenAI-compatible server for one person or one agent."""
