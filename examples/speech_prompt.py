"""Prompts a text model with speech: Whisper's encoder output, through an adaptor, in a chat message.

The adaptor is UNTRAINED, so the answer is not a transcript. This shows the plumbing: with a trained adaptor's
weights in its place, nothing else changes.

    python examples/speech_prompt.py [--audio speech.wav] [--beams 4] [--tensorrt-llm]
"""

import argparse
import math
import wave

import numpy as np
import torch
from transformers import AutoConfig, WhisperFeatureExtractor, WhisperModel

import tensorrt_llm_ext  # noqa: F401
from tensorrt_llm_ext.prompts import chat_prompt

ENCODER = "openai/whisper-tiny"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_RATE = 16_000
SAMPLES_PER_FRAME = 320  # of the encoder's output
MAX_SECONDS = 30


def read_audio(path: str | None) -> np.ndarray:
    """Samples in [-1, 1]. Without a file, one second of a rising tone."""
    if path is None:
        time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
        return np.sin(2 * np.pi * (200 + 300 * time) * time).astype(np.float32)
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (SAMPLE_RATE, 1, 2):
            raise SystemExit(f"{path} must be 16 kHz mono with 16-bit samples")
        if file.getnframes() > MAX_SECONDS * SAMPLE_RATE:
            raise SystemExit(f"{path} is longer than the {MAX_SECONDS} seconds that Whisper takes")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15


@torch.inference_mode()
def speech_rows(audio: np.ndarray, model: str = MODEL) -> torch.Tensor:
    """[frames, the text model's hidden size], 50 frames a second."""
    extractor = WhisperFeatureExtractor.from_pretrained(ENCODER)
    encoder = WhisperModel.from_pretrained(ENCODER).get_encoder()
    features = extractor(audio, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    # Whisper pads its input to 30 seconds; keep the frames that hold sound.
    frames = encoder(features).last_hidden_state[0, : math.ceil(len(audio) / SAMPLES_PER_FRAME)]

    torch.manual_seed(0)
    adaptor = torch.nn.Linear(encoder.config.d_model, AutoConfig.from_pretrained(model).hidden_size)
    return adaptor(frames)


def main(arguments: list[str] | None = None) -> list[int]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--audio", help="a 16 kHz mono WAV file (default: a tone)")
    parser.add_argument("--model", default=MODEL, help="the text model, by name or folder")
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument(
        "--tensorrt-llm", action="store_true", help="run on TensorRT-LLM, not in this process"
    )
    options = parser.parse_args(arguments)
    if options.tensorrt_llm:
        from tensorrt_llm import LLM, SamplingParams
    else:
        from tensorrt_llm_ext.embedded import LLM, SamplingParams

    rows = speech_rows(read_audio(options.audio), options.model)
    params = SamplingParams(max_tokens=options.max_tokens, use_beam_search=options.beams > 1, n=options.beams)
    with LLM(model=options.model, max_beam_width=options.beams) as llm:
        prompt = chat_prompt(llm.tokenizer, [{"role": "user", "content": ["Transcribe this: ", rows]}])
        result = llm.generate(prompt, params, use_tqdm=False)

    best = result.outputs[0]
    print(f"{len(rows)} speech rows in a prompt of {len(result.prompt_token_ids)} positions")
    print(f"The adaptor is untrained, so this is no transcript: {best.text!r}")
    return list(best.token_ids)


if __name__ == "__main__":
    main()
