"""Preprocessing, language detection and decoding of openai/whisper, with a small model."""

import numpy as np
import torch
from whisper.audio import log_mel_spectrogram, pad_or_trim
from whisper.decoding import DecodingOptions
from whisper.model import ModelDimensions, Whisper


def examples():
    yield log_mel_spectrogram, (torch.randn(4000) / 9,), {"padding": 480}
    yield log_mel_spectrogram, (np.random.randn(480000).astype("float32"),), {"n_mels": 128}
    yield pad_or_trim, (torch.randn(2, 50), 30), {}
    yield pad_or_trim, (torch.randn(2, 50), 70), {}
    audio = {"n_mels": 80, "n_audio_ctx": 10, "n_audio_state": 16, "n_audio_head": 2, "n_audio_layer": 1}
    text = {"n_vocab": 51865, "n_text_ctx": 16, "n_text_state": 16, "n_text_head": 2, "n_text_layer": 1}
    model = Whisper(ModelDimensions(**audio, **text))
    mel = torch.randn(1, 80, 20)
    yield model.detect_language, (mel,), {}
    yield model.decode, (mel, DecodingOptions(language="en", sample_len=4, fp16=False)), {}
