default_stage:
  default_modifiers:
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*mlp.gate$']
      scheme: FP8_DYNAMIC
      kv_cache_scheme: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: attn_head,
        dynamic: false}
      bypass_divisibility_checks: false
      requires_calibration_data: true
