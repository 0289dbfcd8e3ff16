"""The engines that stand behind the contract."""
