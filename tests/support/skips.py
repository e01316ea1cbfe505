"""The only skips that CI accepts. Any other may hide a mistyped model or a tool that failed to install."""

# Those of the zoo's usual sample that its sizes do not suit.
_UNBUILT = (
    "BitBackbone",
    "CohereCompassModel",
    "Mamba2ForCausalLM",
    "MobileViTForSemanticSegmentation",
    "OneFormerForUniversalSegmentation",
    "PPDocLayoutV2ForObjectDetection",
    "TableTransformerModel",
    "XLMForMultipleChoice",
    "ZoeDepthForDepthEstimation",
)
# Not every mirror of the Hub has these.
_UNMIRRORED = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")


def is_expected(reason):
    return any(f"cannot build {name} " in reason for name in _UNBUILT) or any(
        reason.endswith(f" for {name}.") for name in _UNMIRRORED
    )
