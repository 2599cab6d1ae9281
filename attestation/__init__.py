"""Certificates, evidence and its verification, receipts and sealed-session cryptography."""
