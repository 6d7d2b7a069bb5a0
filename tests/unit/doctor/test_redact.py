import pytest

from mcompat.doctor.redact import redacted

SECRET = "Zx81kQ0pLm42Yt77Bc90Ad13Ef56Gh24Ij"


@pytest.mark.parametrize(
    "text",
    [
        "https://user:{}@host.invalid/simple",
        "git+https://{}@host.invalid/team/repo.git",
        "https://me@mail.invalid:a/{}@host.invalid",
        "https://host.invalid/a.whl?X-Amz-Signature={}&x=1",
        "https://host.invalid/t/{}/channel",
        "HF_TOKEN={}",
        "login(password='{}')",
        "login(token = '{}')",
        '{{"api_key": "{}"}}',
        "Authorization: Bearer {}",
        "hf_{}",
        "ghp_{}",
    ],
)
def test_masked(text):
    assert SECRET not in redacted(text.format(SECRET))


@pytest.mark.parametrize(
    "text",
    [
        "git+https://github.com/NVIDIA/apex",
        "KeyError: 'pad_token'",
        "calculate_per_token_loss=True, pad_token=None",
        "/home/me@corp/tokenizers/task-0123456789012345678901/hf_model.py",
        "tokenizers parallelism is false",
    ],
)
def test_left_alone(text, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert redacted(text) == text
