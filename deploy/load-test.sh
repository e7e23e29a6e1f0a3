#!/usr/bin/env bash
# Load a running server with guidellm at several levels of concurrency. See docs/sizing.md.
#   LASTWORD_API_KEY=... deploy/load-test.sh TOKENIZER [guidellm options]
set -euo pipefail

tokenizer=${1:?give the Hugging Face repo or the folder that holds the tokenizer of the model}
shift
# A variable, since other users can read a command line.
export GUIDELLM__SPEC__BACKEND__API_KEY=${LASTWORD_API_KEY:?set it to a key of the server}
export GUIDELLM__SPEC__BACKEND__KIND=openai_http
# By default it starts ten processes at each level and writes thousands of prompts ahead, on cores the server may need.
export GUIDELLM__MAX_WORKER_PROCESSES=${GUIDELLM__MAX_WORKER_PROCESSES:-2}

# With a new seed each time, no prompt is in the cache from an earlier run.
exec guidellm run \
    --backend "kind=openai_http,target=${URL:-http://127.0.0.1:8000},verify=true${MODEL:+,model=$MODEL}" \
    --tokenizer "kind=huggingface_auto,model=$tokenizer" \
    --data "kind=synthetic_text,prompt_tokens=${PROMPT_TOKENS:-512},output_tokens=${OUTPUT_TOKENS:-128}" \
    --data-loader kind=pytorch,prefetch_factor=256 \
    --seed "kind=static,value=$(date +%s)" \
    --profile kind=concurrent --override profile.streams "${STREAMS:-1,4,16,64}" \
    --constraint "kind=max_duration,seconds=${DURATION:-60}" \
    --output "kind=json,path=${REPORT:-load-test.json}" \
    "$@"
