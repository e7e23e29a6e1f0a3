"""Text in and out of a model: templates, dialects, parsing and grammars."""
