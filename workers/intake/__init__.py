"""All that happens to a job before the engine sees it: queue bounds, rendering, tokenizing and grammars."""
