"""OpenAI's requests and replies as plain JSON data, and their mapping to the SDK. Nothing here knows HTTP."""
