"""The one path from a conversation to tokens. Only the chat template's own rendering decides what they are."""
