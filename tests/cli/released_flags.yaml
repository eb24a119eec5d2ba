# Flags that a release has had. Add to this at each release, and never take away.
engine: &engine >
  --allowed-local-media-path --allowed-media-domains --async-scheduling --block-size --chat-template
  --compilation-config --config --config-format --data-parallel-size --device --disable-custom-all-reduce
  --disable-log-requests --disable-log-stats --disable-uvicorn-access-log --distributed-executor-backend --download-dir
  --dtype --enable-auto-tool-choice --enable-chunked-prefill --enable-log-requests --enable-prefix-caching
  --enable-prompt-tokens-details --enforce-eager --generation-config --gpu-memory-utilization --guided-decoding-backend
  --hf-overrides --keep-newest-images --kernels --kv-cache-dtype --kv-cache-memory-bytes --limit-mm-per-prompt
  --load-format --max-image-edge --max-logprobs --max-model-len --max-num-batched-tokens --max-num-seqs
  --max-seq-len-to-capture --mm-encoder-cache-gb --mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-kwargs
  --model --no-async-scheduling --no-disable-custom-all-reduce --no-disable-log-requests --no-disable-log-stats
  --no-disable-uvicorn-access-log --no-enable-auto-tool-choice --no-enable-chunked-prefill --no-enable-log-requests
  --no-enable-prefix-caching --no-enable-prompt-tokens-details --no-enforce-eager --no-trust-remote-code
  --no-use-tqdm-on-load --num-gpu-blocks-override --override-generation-config --pipeline-parallel-size --quantization
  --rank-timeout --revision --seed --swap-space --tensor-parallel-size --tokenizer --tokenizer-mode --tool-call-parser
  --trust-remote-code --use-tqdm-on-load --uvicorn-log-level -O -cc -dp -pp -q -tp
commands:
  serve:
    - *engine
    - >
      --allow-credentials --allowed-headers --allowed-methods --allowed-origins --api-key --host --max-queued-requests
      --no-allow-credentials --port --served-model-name --shutdown-timeout --ssl-ca-certs --ssl-cert-reqs --ssl-certfile
      --ssl-ciphers --ssl-keyfile
  chat:
    - *engine
    - >
      --image --max-tokens --repetition-penalty --system-prompt --temperature --top-k --top-p
  run-batch:
    - *engine
    - >
      --api-key --concurrency --delimiter --encoding --id-column --image-column --input-file --max-tokens --no-images
      --no-overwrite --no-progress --no-retry-failed --output-file --overwrite --progress --prompt --prompt-file
      --retry-failed --schema --served-model-name --system-prompt --temperature --url -i -o
  eval:
    - *engine
    - >
      --api-key --compare --concurrency --data --json --limit --max-tokens --no-overwrite --no-retry-failed --output
      --overwrite --prompt-template --protocol --repeated-images --rescore --retry-failed --split --subjects --url
      --variant -o
  plan:
    - *engine
    - >
      --device-memory --json
  verify:
    - *engine
    - >
      --image --json --reference
  bench:
    - >
      --api-key --concurrency --image --image-size --json --max-tokens --model --repeat --workload
