"""The development issuer's sign-in page, where anyone can be anyone."""

from tollhouse.demo.sign_in.code_flow import CodeFlow

__all__ = ["CodeFlow"]
