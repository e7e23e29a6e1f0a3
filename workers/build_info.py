"""Print how llama.cpp was built, for processes that must not load it themselves."""

import json

from workers.engine.llama import build_features, supports_gpu

if __name__ == "__main__":
    print(json.dumps({"gpu": supports_gpu(), "features": build_features()}))
