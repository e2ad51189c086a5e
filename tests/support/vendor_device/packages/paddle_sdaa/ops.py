from paddle.base import core


def fused_rms_norm(x, weight, epsilion=1e-6):  # the vendor's spelling
    return core.eager._run_custom_op("custom_fused_rms_norm", x, weight, epsilion)[0]
