"""traceattn"""
