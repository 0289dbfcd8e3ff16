# Images are encoded on one worker, the prompt is computed on a second, and a third decodes.
# The other groups take the encoder's address and options from it. See docs/guides/clients.md.
name: multimodal
model: HuggingFaceTB/SmolVLM-256M-Instruct
frontend: {port: 8000, router-mode: kv}
workers:
  encode:
    role: encode
    # With splitting, an image becomes about a dozen tiles, which is slow without a GPU.
    args: {modality: multimodal, mm-processor-kwargs: {do_image_splitting: false}}
  prefill: {role: prefill, replicas: 1}
  decode: {role: decode, replicas: 1}
