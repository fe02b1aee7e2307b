"""What single architectures need besides the shrinking in `tiny.py`."""

from pathlib import Path

import torch

CANNOT_BUILD = {
    "evolla": "its auto class refuses its configuration, which transformers registers under two names",
    "gemma3n": "its vision tower is always a timm model",
    "shieldgemma2": "its auto class does not find the weights that it saved itself",
}
NO_FORWARD = {"xlnet"}  # its attention weights are always float32, and refuse 16-bit states


def _before(**settings):
    return settings, {}


def _after(**settings):
    return {}, settings


def _text(entry, **others):
    """The entry of a text decoder, for a model that holds it. `others` change the rest of the shrunk configuration."""
    before, after = entry
    return {"text_config": before} if before else {}, {"text_config": after, **others}


_BOTH_ATTENTIONS = ["sliding_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HALF_ROTARY = {"rope_parameters": {"partial_rotary_factor": 0.5}}
_MAMBA = {"mamba_d_head": "auto", "mamba_d_state": 16, "mamba_chunk_size": 16}
_SIGLIP = {"model_type": "siglip_vision_model"}
_IMAGE_CODEC = {"base_channels": 32, "channel_multiplier": [1, 2], "num_res_blocks": 1, "latent_channels": 32}
_IMAGE_TOKENS = {"<image>": 300, "<|extra_200|>": 301, "IMGIMGAZ": 302, "<|visual token 000000|>": 303}
_AUDIO_CODEC = {"num_filters": 8, "downsampling_ratios": [2, 2], "depths": [1, 1, 1]}
_SAM = {"output_channels": 64, "image_size": 128, "window_size": 4}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4 = _before(enable_moe_block=True, **_GEMMA4_EXPERTS)
_GEMMA4_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_GEMMA3N = _after(
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=_BOTH_ATTENTIONS * 2,
    intermediate_size=64,
    activation_sparsity_pattern=[0.95, 0.95, 0.0, 0.0],
)
_COMPASS = _before(
    num_hidden_layers=2, layer_types=_BOTH_ATTENTIONS, rope_parameters=dict.fromkeys(_BOTH_ATTENTIONS, _ROPE)
)
_QWEN4_EXP = (
    {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    {"ple_layer_ids": [1], "split_ngram_parts": 2, "eos_token_id": 2},
)
_INKLING_LOOP = _after(
    num_hidden_layers=3,
    layer_types=["hybrid_sliding", "hybrid", "hybrid"],
    n_layers_per_attn_res_block=1,
    loop_layer_index_start=1,
    loop_layer_index_end=2,
)
_GLM_VISION = _text(_after(**_HALF_ROTARY))
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_GRANITE_SPEECH = _after(
    encoder_config={"hidden_dim": 128, "dim_head": 64}, projector_config={"encoder_hidden_size": 128}
)
_MINIMAX_M3 = _after(
    layer_types=["full_attention", "indexed_attention"], mlp_layer_types=["dense", "sparse"], index_block_size=4
)
_LFM2 = _after(layer_types=["conv", "full_attention"], full_attn_idxs=[1])
_ACTIONS = _after(
    chunk_size=4,
    vlm_config={
        "image_token_index": 3,
        "projection_dim": 128,
        "vision_config": {"image_size": 14, "projection_dim": 128},
    },
)
_BLT_LOCAL = {"hidden_size_global": 256}
_QWEN3_THINKER = {"text_config": {"head_dim": 128}}

# By type: what the default configuration is given before it is shrunk, and what is changed in it after.
SETTINGS = {
    "apertus1p5": _after(
        text_config={"vocab_size": 384},
        vision_config={**_IMAGE_CODEC, "codebook_size": 32, "spatial_scale_factor": 2},
        audio_config={"codebook_size": 32, "codebook_dim": 128, "num_filters": 4},
        image_token_offset=320,
        audio_token_offset=352,
    ),
    "axk2": _after(gated_norm_rank=64),
    "bamba": _after(attn_layer_indices=[1], **_MAMBA),
    "blip-2": _after(image_token_index=3, num_query_tokens=1),
    "blt": _after(encoder_hash_byte_group_vocab=64, encoder_config=_BLT_LOCAL, decoder_config=_BLT_LOCAL),
    "chameleon": _after(vq_config=_IMAGE_CODEC, vocabulary_map=_IMAGE_TOKENS),
    "codegen": _after(n_embd=256, n_head=4),
    "cohere_asr_v2": _after(alignment_head_config={"word_timestamp_layer": 0, "word_boundary_layer": 1}),
    "cohere_compass": _text(_COMPASS),
    "cohere_compass_text": _COMPASS,
    "dbrx": _before(attn_config={"rope_theta": 10000.0, "clip_qkv": 8.0}),
    "deepseek_ocr2": _text(
        _before(num_hidden_layers=2, mlp_layer_types=["dense", "sparse"], num_experts_per_tok=2),
        vision_config={"sam_config": {**_SAM, "downsample_channels": [64, 256]}},
    ),
    "deepseek_v2": _before(num_experts_per_tok=2, first_k_dense_replace=1),
    "deepseek_vl_hybrid": _after(high_res_vision_config=_SAM),
    "diffusion_gemma": _text(_before(**_GEMMA4_EXPERTS)),
    "doge": _after(is_moe=True),
    "dory": _after(
        num_hidden_layers=6,
        n_input_layers=2,
        n_recurrent_layers=2,
        n_output_layers=2,
        layer_types=["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    ),
    "dots1": _before(n_shared_experts=1, n_routed_experts=4, num_experts_per_tok=2, first_k_dense_replace=1),
    "emu3": _after(
        vq_config={**_IMAGE_CODEC, "hidden_size": 64, "latent_channels": 4, "attn_resolutions": [1]},
        vocabulary_map=_IMAGE_TOKENS,
    ),
    "falcon_h1": _after(mamba_d_ssm=128, **_MAMBA),
    "fast_vlm": _before(vision_config=_SIGLIP),
    "fun_asr_nano": _after(adaptor_config={"hidden_size": 128, "intermediate_size": 32}),
    "gemma3n": _text(_GEMMA3N),
    "gemma3n_text": _GEMMA3N,
    "gemma4": (
        {"text_config": _GEMMA4[0], "vision_config": {}, "audio_config": {}},
        {"vision_config": {"position_embedding_size": 64}, "audio_config": {"output_proj_dims": 128}},
    ),
    "gemma4_assistant": _before(text_config={"model_type": "gemma4_text", **_GEMMA4_ASSISTANT}),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": (
        {"vision_config": {}, "audio_config": {}},
        {"vision_config": {"patch_size": 8, "mm_embed_dim": 128, "output_proj_dims": 128}},
    ),
    "glm46v": _GLM_VISION,
    "glm4v": _GLM_VISION,
    "glm4v_moe": _text(_after(head_dim=128)),
    "glm5_next": _text(_after(index_kpool=2, index_topk=8)),
    "glmga": _GLM_VISION,
    "granite4_vision": _after(downsample_rate="4/8", deepstack_layer_map=[[-1, 0]], spatial_target_layers=[0, 1, 0, 1]),
    "granite_speech": _GRANITE_SPEECH,
    "granite_speech_plus": _GRANITE_SPEECH,
    "granitemoehybrid": _after(layer_types=["linear_attention", "full_attention"], **_MAMBA),
    "hrm_text": _after(num_layers_per_stack=2, num_hidden_layers=16),
    "hunyuan_v1_moe": _before(num_experts=4, moe_topk=2),
    "hunyuan_vl": _text(_after(rope_parameters={"mrope_section": [16, 16, 16, 16]})),
    "hy_v4_vl": _after(vision_config={"max_image_size": 64}),
    "inkling2_loop": _text(_INKLING_LOOP),
    "inkling2_loop_text": _INKLING_LOOP,
    "inkling_mm_model": _after(vision_config={"patch_size": 4, "n_layers": 4}, audio_config={"mel_vocab_size": 8}),
    "instructblip": _after(image_token_index=3, num_query_tokens=1),
    "instructblipvideo": _after(video_token_index=3, num_query_tokens=1),
    "jamba": _after(attn_layer_period=2, attn_layer_offset=1),
    "janus": _after(
        vision_config={"projection_dim": 256},
        vq_config={**_IMAGE_CODEC, "num_embeddings": 64, "projection_dim": 256, "image_token_embed_dim": 256},
    ),
    "kolibri1_1": _after(num_key_value_heads=1),
    "kosmos-2": _after(latent_query_num=4),
    "kyutai_speech_to_text": _after(
        num_codebooks=2, ffn_dim=128, codec_config={"upsample_groups": 128, "num_filters": 4, "num_quantizers": 2}
    ),
    "lfm2": _LFM2,
    "lfm2_moe": _before(num_hidden_layers=2, layer_types=["conv", "full_attention"]),
    "lfm2_vl": _text(_LFM2),
    "llama4": _after(
        vision_config={
            "intermediate_size": 512,
            "vision_output_dim": 128,
            "projector_input_dim": 128,
            "projector_output_dim": 128,
        }
    ),
    "mimo_v2_flash": _after(num_key_value_heads=1),
    "minimax_m3_vl": _text(_MINIMAX_M3),
    "minimax_m3_vl_text": _MINIMAX_M3,
    "molmo2": _after(**_MOLMO),
    "molmo3": _after(
        **_MOLMO, subpatch_hidden_size=64, patch_position_embedding_size=64, point_query_dims=[64, 64, 32]
    ),
    "moshi": _after(ffn_dim=128),
    "muse_glimmer": _after(out_hidden_size=768),
    "muse_spark": _after(out_hidden_size=768, audio_config={"hidden_sizes": [32, 32, 64, 64]}),
    "nemo_speechlm": _after(
        audio_config={"diarization_config": {"head_config": {"audio_hidden_size": 128}}},
        word_timestamp_config={"hidden_size": 256, "blank_token_id": 319},
    ),
    "nemotron": _before(num_key_value_heads=2),
    "nemotron_h_omni": _after(vision_hidden_size=128, vision_config={"max_img_size": 224}),
    "omniasr": _after(audio_config={"conv_dim": [32] * 7}),
    "perception_lm": ({"vision_config": _SIGLIP}, {"vision_config": {"model_args": {"embed_dim": 128}}}),
    "phi4_multimodal": _after(
        audio_config={"ext_pw_out_channel": 128, "depthwise_separable_out_channel": 128, "nemo_conv_channels": 32}
    ),
    "pi0": _ACTIONS,
    "pi05": _ACTIONS,
    "qwen2_5_omni": _after(
        token2wav_config={
            "dit_config": {"emb_dim": 64, "num_embeds": 64, "enc_channels": [32, 32, 32, 32, 96]},
            "bigvgan_config": {"upsample_initial_channel": 64},
        }
    ),
    "qwen2_vl": _after(vision_config={"embed_dim": 128, "hidden_size": 256}),
    "qwen3_omni_moe": _after(
        thinker_config=_QWEN3_THINKER,
        talker_config={
            "num_code_groups": 2,
            "thinker_hidden_size": 128,
            "spatial_merge_size": 2,
            "code_predictor_config": {"num_code_groups": 2},
            "text_config": {"shared_expert_intermediate_size": 64},
        },
        code2wav_config={"codebook_size": 64, "num_quantizers": 2, "decoder_dim": 64},
    ),
    "qwen3_omni_moe_thinker": _after(**_QWEN3_THINKER),
    "qwen4_exp": _text(_QWEN4_EXP),
    "qwen4_exp_text": _QWEN4_EXP,
    "recurrent_gemma": _after(num_hidden_layers=3, intermediate_size=128, head_dim=64),
    "reformer": _after(is_decoder=True, hash_seed=0, num_buckets=2, axial_pos_embds=False),
    "step3p7": _text(
        _before(
            num_hidden_layers=2, layer_types=_BOTH_ATTENTIONS, mlp_layer_types=["dense", "sparse"], sliding_window=8
        ),
        vision_config={"hidden_size": 64},
    ),
    "unlimited_ocr": _after(vision_config={"sam_config": {**_SAM, "downsample_channels": [64, 128]}}),
    "vibevoice": _after(audio_config=_AUDIO_CODEC, semantic_model_config=_AUDIO_CODEC),
    "vibevoice_asr": _after(
        acoustic_tokenizer_encoder_config=_AUDIO_CODEC, semantic_tokenizer_encoder_config=_AUDIO_CODEC
    ),
    "xmod": _after(default_language="en_XX"),
    "zamba": _after(
        num_hidden_layers=3,
        layers_block_type=["linear_attention", "hybrid", "hybrid"],
        attention_hidden_size=256,
        attention_head_dim=128,
        mamba_dt_rank=64,
    ),
    "zamba2": _after(
        attention_hidden_size=256, attention_head_dim=128, mamba_headdim=128, kv_channels=64, num_query_groups=2
    ),
}


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _image(config, *frames):
    size = config.vision_config.image_size
    return _noise(1, *frames, 3, size, size)


def _picture(config, ids):
    return {"pixel_values": _image(config)}


def _image_places(config, ids):
    return {
        "pixel_values": _image(config),
        "image_embeds_position_mask": (ids < ids.min() + config.latent_query_num).long(),
    }


def _drafting(config, ids):
    """An assistant reads the states, keys and values of the model that it drafts for."""
    text, length = config.text_config, ids.shape[1]
    layers = zip(text.layer_types, text.per_layer_config, strict=True)
    shared = {kind: 2 * (_noise(1, layer.num_key_value_heads, length, layer.head_dim),) for kind, layer in layers}
    return {"inputs_embeds": _noise(1, length, 2 * config.backbone_hidden_size), "shared_kv_states": shared}


def _acting(config, ids):
    return {
        "pixel_values": _image(config.vlm_config, 1),
        "pixel_attention_mask": torch.ones(1, 1, dtype=torch.bool),
        "attention_mask": torch.ones_like(ids),
        "noise": _noise(1, config.chunk_size, config.max_action_dim),
        "timestep": torch.tensor([0.5]),
    }


# By type: the other arguments that a forward pass needs, from the configuration and the tokens.
EXTRA_INPUTS = {
    "blip": _picture,
    "blip-2": _picture,
    "diffusion_gemma": lambda config, ids: {"decoder_input_ids": ids},
    "gemma4_assistant": _drafting,
    "gemma4_unified_assistant": _drafting,
    "idefics": lambda config, ids: {
        "pixel_values": _image(config, 1),
        "image_attention_mask": torch.ones_like(ids)[..., None],
    },
    "instructblip": lambda config, ids: {"pixel_values": _image(config), "qformer_input_ids": ids},
    "instructblipvideo": lambda config, ids: {"pixel_values": _image(config, 1), "qformer_input_ids": ids},
    "kosmos-2": _image_places,
    "kyutai_speech_to_text": lambda config, ids: {"input_ids": ids[..., None].repeat(1, 1, 1 + config.num_codebooks)},
    "pi0": lambda config, ids: _acting(config, ids) | {"state": _noise(1, config.max_state_dim)},
    "pi05": _acting,
    "voxtral_realtime": lambda config, ids: {
        "input_features": _noise(1, config.audio_config.num_mel_bins, ids.shape[1] * config.audio_length_per_tok)
    },
}


def _redo_rotary_table(model):
    """Building in 16 bits computes it less exactly than loading does."""
    model._init_weights(model.transformer.rotary_emb)


def _save_speakers_too(model):
    """Loading insists on a file that saving does not write."""
    save_weights = model.save_pretrained

    def save_pretrained(folder, **options):
        save_weights(folder, **options)
        torch.save({}, Path(folder, "spk_dict.pt"))

    model.save_pretrained = save_pretrained


def _fill_talker(model):
    """Nothing initialises its experts, so they hold whatever was in memory."""
    for name, weight in model.talker.named_parameters():
        if ".experts." in name:
            torch.nn.init.normal_(weight, std=0.02)


# By type: what a new model needs so that it is the same after saving and loading.
REPAIRS = {"codegen": _redo_rotary_table, "gptj": _redo_rotary_table, "qwen2_5_omni": _save_speakers_too}
REPAIRS["qwen3_omni_moe"] = _fill_talker
