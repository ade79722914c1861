"""Pretrained text embeddings, from the extra `text`. Its libraries load only when a model is opened."""

from stackrun.features.embeddings.text_model import TextModel

__all__ = ["TextModel"]
